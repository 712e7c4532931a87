cmake_minimum_required(VERSION 3.18)
project(moejax_native CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-address -ffp-contract=fast)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB_DIR)

add_library(_library MODULE
  formula_handlers.cc host_calls.cc mixer_handlers.cc product_handlers.cc
  attention.cc delta_rule.cc indexer.cc instruction_sets.cc limits.cc product.cc scratch.cc thread_pool.cc)
target_include_directories(_library SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_library PRIVATE Threads::Threads)
set_target_properties(_library PROPERTIES PREFIX "")

# The inner loops are one source, compiled once for each instruction set.
function(add_instruction_set name)
  add_library(${name} OBJECT loops/loops.cc)
  target_compile_definitions(${name} PRIVATE MOEJAX_INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_library PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _library LIBRARY DESTINATION moejax/kernels/native)
