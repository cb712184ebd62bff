bitsift_library(records
  SOURCES json_layout.cc record_tokens.cc records.cc shapes.cc
  PUBLIC bitsift_text)
# Optimizing the JSON library doubles the time to compile it, and base/json.cc does the parsing.
target_compile_options(bitsift_records PRIVATE -O1)
