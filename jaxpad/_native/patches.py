unfold = fold = None
