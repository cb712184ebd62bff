cmake_minimum_required(VERSION 3.25)
project(generate LANGUAGES CXX)

find_package(bitsift-client REQUIRED)
add_executable(generate generate.cc)
target_link_libraries(generate PRIVATE bitsift::client)
