version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Clients depend on the name bitsift.v1.Inference.
    - SERVICE_SUFFIX
  # Its names are gRPC's.
  ignore:
    - grpc
