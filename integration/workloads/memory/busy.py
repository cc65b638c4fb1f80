import json

orders = [{"id": number, "items": [f"item-{item}" for item in range(10)]} for number in range(100)]
for _ in range(200):
    json.loads(json.dumps(orders))
