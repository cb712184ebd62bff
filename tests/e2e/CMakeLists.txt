set(BITSIFT_TEST_PYTHON ${PROJECT_SOURCE_DIR}/.venv/bin/python CACHE FILEPATH
    "A Python that has the packages of requirements/test.txt")

foreach(name IN ITEMS gguf inference chat_templates lifecycle client_commands loadtest model_commands selective)
  add_test(NAME e2e.${name}
           COMMAND ${BITSIFT_TEST_PYTHON} -m pytest --quiet -p no:cacheprovider test_${name}.py
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  # Each server takes every core, and the first test may have to download the model.
  set_tests_properties(e2e.${name} PROPERTIES
    LABELS e2e RUN_SERIAL ON TIMEOUT 900 ENVIRONMENT BITSIFT_PROGRAM=$<TARGET_FILE:bitsift>)
endforeach()
