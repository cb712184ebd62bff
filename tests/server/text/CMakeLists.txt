bitsift_test(text
  SOURCES chat_test.cc oracle_test.cc text_stream_test.cc tokenizer_test.cc
  LIBRARIES bitsift_text)
