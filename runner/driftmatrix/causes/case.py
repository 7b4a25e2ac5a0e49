class Case:
    def __init__(self, *a):
        pass
