# The engine: Legion, FlexFlow and our forward pass in one library that knows nothing of Python.
# wheels/engine.py configures this project inside the build cache and passes the FF_ variables.
cmake_minimum_required(VERSION 3.27)
set(CMAKE_CUDA_ARCHITECTURES ${FF_CUDA_ARCH})
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
project(flexspec_engine LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)

# Asserts name their files, and a wheel should not say where it was built. The flag goes through a
# file, because nvcc would split the path at a comma or a space.
cmake_path(GET FF_SOURCE_DIR PARENT_PATH work_dir)
file(CONFIGURE OUTPUT paths.rsp CONTENT "\"-ffile-prefix-map=${work_dir}/=\"\n")

# NDEBUG stays off: some of upstream's asserts have side effects.
set(host_flags -O1 -ffunction-sections -fdata-sections -fvisibility=hidden -fvisibility-inlines-hidden
  @paths.rsp)
list(JOIN host_flags "," nvcc_host_flags)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${nvcc_host_flags}>")

add_subdirectory(../third_party/FlexFlow FlexFlow)
add_subdirectory(tuned)

add_library(nccl OBJECT nccl/nccl.cc)
target_include_directories(nccl SYSTEM PRIVATE ${FF_CUDA_INCLUDES})

add_library(flexspec_engine SHARED passes.cc
  upstream/all_reduce.cc upstream/engine.cc upstream/footprint.cc upstream/graphs.cc
  upstream/runtime.cc upstream/tasks.cu upstream/tree_batch.cc)
target_link_libraries(flexspec_engine PRIVATE
  tuned nccl flexflow legion "${FF_CUDART}" "${FF_CUBLAS}" pthread rt ${CMAKE_DL_LIBS})
target_link_options(flexspec_engine PRIVATE -s LINKER:--gc-sections LINKER:--no-undefined)
