window_max = None
