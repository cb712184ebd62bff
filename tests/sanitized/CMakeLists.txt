# Programs whose concurrent parts are sanitized, and that take the rest from the ordinary build.
# They build in a fraction of the time of the asan and tsan presets. scripts/soak runs them.

# sanitized_program(NAME SANITIZER name SOURCES file... REBUILD target... LIBRARIES target...)
function(sanitized_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" SANITIZER "SOURCES;REBUILD;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} ${arg_REBUILD})
  target_link_options(${name} PRIVATE -fsanitize=${arg_SANITIZER})
  set(copies "")
  # With these objects, the linker needs nothing from the targets' own archives.
  foreach(target IN LISTS arg_REBUILD)
    get_target_property(sources ${target} SOURCES)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM sources PREPEND ${folder}/)
    set(copy ${target}_${arg_SANITIZER})
    add_library(${copy} OBJECT EXCLUDE_FROM_ALL ${sources})
    target_link_libraries(${copy} PRIVATE ${target})
    target_compile_definitions(${copy} PRIVATE $<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>)
    target_include_directories(${copy} PRIVATE $<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>)
    target_link_libraries(${name} PRIVATE ${copy})
    list(APPEND copies ${copy})
  endforeach()
  foreach(target IN LISTS name copies)
    target_compile_options(${target} PRIVATE -fsanitize=${arg_SANITIZER} -O0 -g1)
    set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    bitsift_unite(${target})
  endforeach()
endfunction()

sanitized_program(bitsift_asan
  SANITIZER address
  SOURCES ${PROJECT_SOURCE_DIR}/server/cli/main.cc
  REBUILD bitsift_api bitsift_engine bitsift_serving bitsift_sharing
  LIBRARIES bitsift_cli)

sanitized_program(engine_tsan
  SANITIZER thread
  SOURCES ../base/sharing_test.cc ../server/engine/engine_test.cc
          ../server/engine/fake_runner.cc ../server/engine/soak_test.cc
  REBUILD bitsift_engine bitsift_serving bitsift_sharing
  LIBRARIES bitsift_eval bitsift_testing GTest::gmock_main)
