pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

bitsift_library(text
  SOURCES chat.cc chat_template.cc chat_variables.cc generation_defaults.cc gpt2_files.cc
          marked_text.cc model_text.cc stop_filter.cc text_documents.cc text_stream.cc tokenizer.cc
          tokenizer_config.cc utf8.cc
          jinja/conversions.cc jinja/expression_parser.cc jinja/filters.cc jinja/json_reader.cc
          jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/printing.cc jinja/renderer.cc
          jinja/sorting.cc jinja/statement_parser.cc
          jinja/strings.cc jinja/template.cc jinja/value.cc
          tokenizer/added_tokens.cc tokenizer/bpe.cc tokenizer/byte_tokens.cc
          tokenizer/detokenizer.cc tokenizer/merge_queue.cc tokenizer/normalizer.cc
          tokenizer/pattern.cc tokenizer/pipeline.cc tokenizer/pre_tokenizer.cc
          tokenizer/tokenizer_file.cc tokenizer/unicode_versions.cc tokenizer/vocabulary.cc
  PUBLIC bitsift_base
  PRIVATE absl::flat_hash_map absl::flat_hash_set nlohmann_json::nlohmann_json PkgConfig::PCRE2
          PkgConfig::UTF8PROC)
