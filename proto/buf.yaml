version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Clients depend on the name bitsift.v1.Inference.
    - SERVICE_SUFFIX
  # Their names are gRPC's and KServe's.
  ignore:
    - grpc
    - inference
breaking:
  use:
    - FILE
