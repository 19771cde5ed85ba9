cmake_minimum_required(VERSION 3.15)
project(ortgpu_shim LANGUAGES C)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(ortgpu_shim MODULE ${sources})
set_target_properties(ortgpu_shim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
install(TARGETS ortgpu_shim DESTINATION ortgpu_helpers)
