bitsift_library(eval PUBLIC bitsift_engine)
