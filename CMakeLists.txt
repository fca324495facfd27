cmake_minimum_required(VERSION 3.18...3.31)
project(crowdnms LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "crowdnms uses vector extensions that need GCC or Clang")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A fused multiply-add would move an IoU across a gate.
add_compile_options(-ffp-contract=off -Wall -Wextra)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
pybind11_add_module(_core NO_EXTRAS cpp/module.cpp cpp/engine.cpp)
target_link_libraries(_core PRIVATE Threads::Threads)

if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
else()
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  add_library(avx2 OBJECT cpp/engine.cpp)
  target_compile_options(avx2 PRIVATE -mavx2 -mbmi -mbmi2 -mpopcnt)
  target_compile_definitions(avx2 PRIVATE CROWDNMS_ISA=avx2)
  target_compile_definitions(_core PRIVATE CROWDNMS_HAS_AVX2)
  # Linked last, so that standard-library code that both builds share comes from the baseline.
  target_link_libraries(_core PRIVATE avx2)
endif()

install(TARGETS _core DESTINATION crowdnms)
