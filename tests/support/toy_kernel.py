from grms_luigi.kernels.jit import compile_kernel


@compile_kernel
def double_number(number):
    return 2 * number
