cmake_minimum_required(VERSION 3.15)
project(ortgpu_shim LANGUAGES C)

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_library(ortgpu_shim MODULE ${sources})
set_target_properties(ortgpu_shim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
# The copy kernels in moves/ must be optimised in every type of build.
target_compile_options(ortgpu_shim PRIVATE -O3)
# An allocator reports failure to ONNX Runtime with a C++ exception, which unwinds through our frames.
target_compile_options(ortgpu_shim PRIVATE -fexceptions)
find_package(Threads REQUIRED)
target_link_libraries(ortgpu_shim PRIVATE Threads::Threads)
install(TARGETS ortgpu_shim DESTINATION ortgpu_helpers)
