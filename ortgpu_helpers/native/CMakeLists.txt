cmake_minimum_required(VERSION 3.15)
project(ortgpu_shim LANGUAGES C)

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_library(ortgpu_shim MODULE ${sources})
set_target_properties(ortgpu_shim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(ortgpu_shim PRIVATE -O3)  # The kernels need it in any type of build.
target_compile_options(ortgpu_shim PRIVATE -fexceptions)  # One passes through a gate.
find_package(Threads REQUIRED)
target_link_libraries(ortgpu_shim PRIVATE Threads::Threads)
install(TARGETS ortgpu_shim DESTINATION ortgpu_helpers)
