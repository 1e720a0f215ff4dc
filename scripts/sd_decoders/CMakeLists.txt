# Builds race.cpp on stable-diffusion.cpp's source and its own ggml, with its defaults: -DSD=path/to/stable-diffusion.cpp
cmake_minimum_required(VERSION 3.24)
project(sd_decoders C CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 17)
set(BUILD_SHARED_LIBS OFF)
add_compile_definitions(GGML_MAX_NAME=128)
add_subdirectory("${SD}/ggml" ggml EXCLUDE_FROM_ALL)

add_executable(race race.cpp "${SD}/src/util.cpp" "${SD}/src/ggml_graph_cut.cpp")
target_include_directories(race PRIVATE "${SD}/src" "${SD}/include" "${SD}/thirdparty" ../../ggml_nd/include)
target_link_libraries(race PRIVATE ggml)
