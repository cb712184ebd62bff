apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smollm
spec:
  predictor:
    # Services named bitsift* would otherwise set BITSIFT_* variables, which are the flags' names.
    enableServiceLinks: false
    model:
      runtime: bitsift
      protocolVersion: grpc-v2
      modelFormat:
        name: huggingface
      storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
      env:
        - name: BITSIFT_QUANTIZE
          value: int8
