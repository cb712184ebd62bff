bitsift_library(fuzz_targets
  SOURCES chat.cc checkpoint.cc events.cc format.cc gguf.cc mutator.cc properties.cc records.cc
          reply.cc requests.cc strings.cc target.cc text.cc tokenizer.cc weights.cc
  PUBLIC bitsift_base bitsift_random
  PRIVATE bitsift_chunks bitsift_hub bitsift_model bitsift_records bitsift_template_rig
          bitsift_testing bitsift_text bitsift_weight_cache)

add_executable(check_parsers check_parsers.cc)
target_link_libraries(check_parsers PRIVATE bitsift_fuzz_targets)
foreach(target chat checkpoint events format gguf records reply requests text tokenizer weights)
  add_test(NAME ParserProperties.${target} COMMAND check_parsers ${target} 3000)
endforeach()
# Each input is a template that is rendered some fifty times.
add_test(NAME ParserProperties.notation COMMAND check_parsers notation 500)
# This one has many parsers, and quick ones.
add_test(NAME ParserProperties.strings COMMAND check_parsers strings 20000)

# Every build compiles it, so that it cannot rot.
add_library(bitsift_libfuzzer OBJECT libfuzzer.cc)
target_link_libraries(bitsift_libfuzzer PUBLIC bitsift_fuzz_targets)

if(BITSIFT_FUZZ)
  # The rest of their library would bring the whole engine into this slow build.
  find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
  set(borrowed api/anthropic/*.cc api/common/*.cc api/json/*.cc api/openai/answers.cc
               api/responses/*.cc api/tokenize/request.cc api/transport/listen_address.cc
               serving/browser_guard.cc serving/calls/call_log.cc serving/calls/key_list.cc
               serving/calls/keys.cc)
  list(TRANSFORM borrowed PREPEND ${PROJECT_SOURCE_DIR}/server/)
  file(GLOB borrowed CONFIGURE_DEPENDS ${borrowed})
  bitsift_library(fuzz_borrowed
    SOURCES ${borrowed}
    PUBLIC bitsift_base bitsift_system bitsift_text bitsift_utf8
    PRIVATE OpenSSL::Crypto)
  target_link_libraries(bitsift_fuzz_targets PRIVATE bitsift_fuzz_borrowed)
  # Only the product's branches guide the fuzzer, and count as coverage.
  target_compile_options(bitsift_fuzz_targets
    PUBLIC -fno-sanitize=fuzzer-no-link -Wno-unused-command-line-argument)
  add_executable(bitsift_fuzz)
  target_link_libraries(bitsift_fuzz PRIVATE bitsift_libfuzzer)
  target_link_options(bitsift_fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_link_libraries(bitsift_fuzz_targets PRIVATE bitsift_api)
  target_compile_options(bitsift_fuzz_targets PUBLIC -O0)
endif()
