upsample = downsample = kernel_gradient = None
