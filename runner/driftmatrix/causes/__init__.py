def diagnose(case):
    return {"name": "unexplained", "detail": "x", "also": []}
