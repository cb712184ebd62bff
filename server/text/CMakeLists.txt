pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

bitsift_library(text
  SOURCES chat.cc chat_json.cc chat_template.cc chat_template_file.cc chat_variables.cc
          generation_defaults.cc
          gpt2_files.cc marked_text.cc model_text.cc reply_grammar.cc stop_matcher.cc
          text_documents.cc text_stream.cc tokenizer.cc tokenizer_config.cc tool_call_parser.cc
          grammar/automaton.cc grammar/characters.cc grammar/conjunction.cc grammar/grammar.cc
          grammar/json_text.cc grammar/matcher.cc grammar/number_range.cc grammar/regex.cc
          grammar/schema.cc grammar/schema_grammar.cc grammar/token_trie.cc
          jinja/conversions.cc jinja/expression_parser.cc jinja/filters.cc jinja/json_reader.cc
          jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/printing.cc jinja/renderer.cc
          jinja/sorting.cc jinja/statement_parser.cc
          jinja/strings.cc jinja/template.cc jinja/value.cc
          tokenizer/added_tokens.cc tokenizer/alignment.cc tokenizer/bpe.cc tokenizer/byte_tokens.cc
          tokenizer/detokenizer.cc tokenizer/merge_queue.cc tokenizer/normalizer.cc
          tokenizer/pattern.cc tokenizer/pipeline.cc tokenizer/pre_tokenizer.cc
          tokenizer/tokenizer_file.cc tokenizer/unicode_versions.cc tokenizer/vocabulary.cc
  PUBLIC bitsift_base bitsift_utf8
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::node_hash_map nlohmann_json::nlohmann_json
          PkgConfig::PCRE2 PkgConfig::UTF8PROC)
