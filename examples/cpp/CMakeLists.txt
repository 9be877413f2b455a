cmake_minimum_required(VERSION 3.18)
project(run_model LANGUAGES CXX)

# The folder that holds the packages tvm and tvm_ffi, as `pip install --target FOLDER apache-tvm` leaves them.
set(TVM_PACKAGES "" CACHE PATH "The folder with the packages tvm and tvm_ffi")
option(WITH_CUDA "Link TVM's CUDA runtime, for a model that was exported on a GPU" OFF)

find_library(TVM_FFI tvm_ffi PATHS "${TVM_PACKAGES}/tvm_ffi/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TVM_RUNTIME tvm_runtime PATHS "${TVM_PACKAGES}/tvm/lib" NO_DEFAULT_PATH REQUIRED)

add_executable(run_model run_model.cc)
target_compile_features(run_model PRIVATE cxx_std_17)
target_include_directories(run_model SYSTEM PRIVATE "${TVM_PACKAGES}/tvm_ffi/include")
# The program names no symbol of the runtimes: they register their functions when they are loaded.
target_link_options(run_model PRIVATE "LINKER:--no-as-needed" "LINKER:--allow-shlib-undefined")
target_link_libraries(run_model PRIVATE "${TVM_FFI}" "${TVM_RUNTIME}")
if(WITH_CUDA)
  target_link_libraries(run_model PRIVATE "${TVM_PACKAGES}/tvm/lib/libtvm_runtime_cuda.so")
endif()
