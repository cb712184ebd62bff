bitsift_test(checkpoint SOURCES checkpoint_test.cc gptq_version_test.cc
             LIBRARIES bitsift_checkpoint)
