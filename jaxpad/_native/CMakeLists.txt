# One plain shared library for each instruction set. Python loads them with ctypes, so one build
# serves every Python. Where they cannot be built, the reason is installed in their place.
cmake_minimum_required(VERSION 3.20)
project(jaxpad LANGUAGES NONE)

option(JAXPAD_STRICT "Treat warnings as errors" OFF)
option(JAXPAD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

macro(give_up reason)
  file(WRITE "${CMAKE_BINARY_DIR}/failed_build.txt" "${reason}")
  install(FILES "${CMAKE_BINARY_DIR}/failed_build.txt" DESTINATION jaxpad/_native)
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  give_up("CMake found no C++17 compiler that works.")
endif()
enable_language(CXX)

if(NOT XLA_HEADERS)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE XLA_HEADERS)
endif()
if(NOT XLA_HEADERS)
  give_up("The jaxlib that they are built against has no wheel for this platform and Python.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-strict-aliasing)
if(JAXPAD_STRICT)
  add_compile_options(-Werror)
endif()
if(JAXPAD_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_custom_target(kernels)
add_library(handlers OBJECT EXCLUDE_FROM_ALL kernels/handlers.cc)
target_include_directories(handlers SYSTEM PRIVATE "${XLA_HEADERS}")

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cc)
list(FILTER kernels EXCLUDE REGEX "handlers.cc$")

# GCC otherwise leaves each activation as one long chain, which the CPU cannot overlap with the next.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(kernels/steps.cc PROPERTIES COMPILE_OPTIONS
    "-fschedule-insns;-fsched-pressure")
endif()

function(add_level name)
  add_library(${name} MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:handlers> ${kernels})
  target_compile_options(${name} PRIVATE ${ARGN})
  # The standard library's templates must not be shared between instruction sets.
  target_link_options(${name} PRIVATE $<$<PLATFORM_ID:Linux>:-Wl,-Bsymbolic>)
  set_target_properties(${name} PROPERTIES PREFIX "libjaxpad_" SUFFIX ".so"
    LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_BINARY_DIR}>")
  add_dependencies(kernels ${name})
endfunction()

add_level(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_level(avx2 -mavx2 -mfma)
  add_level(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

install(CODE "set(build \"${CMAKE_BINARY_DIR}\")")
install(SCRIPT build_kernels.cmake)
