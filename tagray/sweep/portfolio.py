METHODS = ("mlp",)
