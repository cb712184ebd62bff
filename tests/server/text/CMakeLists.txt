bitsift_library(template_rig SOURCES template_rig.cc PUBLIC bitsift_text)
target_compile_options(bitsift_template_rig PRIVATE -O0)

bitsift_test(text
  SOURCES arguments_test.cc chat_test.cc grammar_test.cc jinja_test.cc notation_test.cc
          oracle_test.cc reply_parser_test.cc response_template_test.cc
          schema_keywords_test.cc text_stream_test.cc tokenizer_test.cc
  LIBRARIES bitsift_sharing bitsift_template_rig bitsift_text)

add_executable(check_notations check_notations.cc)
target_link_libraries(check_notations PRIVATE bitsift_template_rig)
target_compile_options(check_notations PRIVATE -O0)

add_executable(tokenize_bench tokenize_bench.cc)
target_link_libraries(tokenize_bench PRIVATE bitsift_random bitsift_text)

add_executable(schema_probe schema_probe.cc)
target_link_libraries(schema_probe PRIVATE bitsift_random bitsift_text nlohmann_json::nlohmann_json)
