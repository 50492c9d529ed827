# Built and run by tests/gpu.sh.
add_executable(kernel_bench kernels.cu)
target_link_libraries(kernel_bench PRIVATE gradsync::cuda)
