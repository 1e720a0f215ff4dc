cmake_minimum_required(VERSION 3.24)
project(ggml_nd LANGUAGES NONE)

set(GGML_ND_SOURCE "" CACHE PATH "A ggml checkout to build instead of the pinned one")
option(GGML_ND_PORTABLE "Build for any CPU of this architecture, not for this machine's" OFF)
option(GGML_ND_CUDA "Build ggml's CUDA backend too" OFF)

include(CheckLanguage)
foreach (language C CXX)
    check_language(${language})
    if (NOT CMAKE_${language}_COMPILER)
        message(FATAL_ERROR "ggml-nd builds ggml from source and found no working ${language} compiler. Install one "
                            "(Debian: apt install build-essential; macOS: xcode-select --install), or set CC and CXX.")
    endif()
    enable_language(${language})
endforeach()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_subdirectory(vendor/ggml)
get_target_property(ggml_folder ggml-cpu SOURCE_DIR)
set_property(SOURCE "${ggml_folder}/ggml-cpu/ggml-cpu.c" TARGET_DIRECTORY ggml-cpu
             APPEND PROPERTY COMPILE_OPTIONS -include "${PROJECT_SOURCE_DIR}/native/ggml_barrier.h")

# One library with a name of its own, whose symbols bind locally: other copies of ggml may share the process.
add_library(ggml_nd_native SHARED native/gather.c native/host.c native/pool.c native/trials.c native/waiting.c)
target_include_directories(ggml_nd_native PRIVATE ggml_nd/include)
foreach (archive ggml ggml-base ggml-cpu)
    # By their objects, since a linker drops the parts of an archive that only Python calls.
    target_sources(ggml_nd_native PRIVATE $<TARGET_OBJECTS:${archive}>)
endforeach()
find_package(Threads REQUIRED)
target_link_libraries(ggml_nd_native PRIVATE ggml Threads::Threads)
set_target_properties(ggml_nd_native PROPERTIES C_STANDARD 11 LINKER_LANGUAGE CXX)
if (GGML_ND_CUDA)
    # The toolkit's libraries are often not on the loader's path.
    find_package(CUDAToolkit REQUIRED)
    set_target_properties(ggml_nd_native PROPERTIES INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}")
endif()
if (NOT APPLE)
    target_link_options(ggml_nd_native PRIVATE LINKER:-Bsymbolic)
endif()

include(CheckCCompilerFlag)
check_c_compiler_flag(-march=native has_march_native)
if (has_march_native AND NOT GGML_ND_PORTABLE)
    target_compile_options(ggml_nd_native PRIVATE -march=native)
endif()

install(TARGETS ggml_nd_native LIBRARY DESTINATION ggml_nd/runtime/lib)
