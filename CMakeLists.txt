cmake_minimum_required(VERSION 3.18)
project(torch_xla_ext LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(PJRT_INCLUDE_DIR "" CACHE PATH "Folder with pjrt_c_api.h, from the xla-cpu-pjrt wheel")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

function(add_extension name folder)
  file(GLOB sources CONFIGURE_DEPENDS "csrc/${folder}/*.cpp")
  pybind11_add_module(${name} NO_EXTRAS ${sources})
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE Threads::Threads)
endfunction()

add_extension(_bridge multicpu)
target_include_directories(_bridge SYSTEM PRIVATE "${PJRT_INCLUDE_DIR}")
add_extension(_native guard)
add_extension(_libtpu libtpu)
target_include_directories(_libtpu SYSTEM PRIVATE "${PJRT_INCLUDE_DIR}")
target_link_libraries(_libtpu PRIVATE ${CMAKE_DL_LIBS})
