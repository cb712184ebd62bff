bitsift_library(records PUBLIC bitsift_text)
# Optimizing the JSON library doubles the time to compile it, and base/json.cc does the parsing.
target_compile_options(bitsift_records PRIVATE -O1)
