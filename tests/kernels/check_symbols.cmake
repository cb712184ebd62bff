# cmake -DNM=nm -DLIBRARY=file -DISA=name -P check_symbols.cmake
#
# Fails if the library defines a function outside its instruction set's namespace. The linker could
# pick that copy for the whole program, which would then crash on an older processor.
execute_process(COMMAND ${NM} --defined-only --extern-only ${LIBRARY}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "${LIBRARY} defines no function")
endif()
list(FILTER functions EXCLUDE REGEX "7bitsift3cpu[0-9]+${ISA}")
if(functions)
  message(FATAL_ERROR "Compiled for ${ISA}, but outside its namespace: ${functions}")
endif()
