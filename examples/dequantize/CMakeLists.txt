cmake_minimum_required(VERSION 3.25)
project(dequantize LANGUAGES CXX)

find_package(bitsift REQUIRED)
add_executable(dequantize dequantize.cc)
target_link_libraries(dequantize PRIVATE bitsift::kernels)
