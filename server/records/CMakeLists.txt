bitsift_library(records PUBLIC bitsift_text)
