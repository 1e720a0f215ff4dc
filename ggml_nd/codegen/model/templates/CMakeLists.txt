# With an installed ggml:  cmake -B build -DCMAKE_PREFIX_PATH=/where/it/is && cmake --build build
# With a checkout of it:   cmake -B build -DGGML_SOURCE=/path/to/ggml && cmake --build build
cmake_minimum_required(VERSION 3.14)
project($name C CXX)

if (NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()

if (GGML_SOURCE)
    set(GGML_LLAMAFILE_DEFAULT ON) # the matrix kernels that llama.cpp builds
    add_subdirectory("$${GGML_SOURCE}" ggml EXCLUDE_FROM_ALL)
    set(GGML_LIBRARIES ggml)
else()
    find_package(ggml REQUIRED)
    set(GGML_LIBRARIES ggml::ggml ggml::ggml-base)
endif()

add_executable(main main.c $name.c)
target_link_libraries(main PRIVATE $${GGML_LIBRARIES})
if (UNIX)
    target_link_libraries(main PRIVATE m)
endif()
