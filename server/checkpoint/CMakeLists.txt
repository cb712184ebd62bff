bitsift_library(checkpoint
  SOURCES checkpoint.cc mapped_file.cc model_files.cc safetensors.cc
  PUBLIC bitsift_base)
