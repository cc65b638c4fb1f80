# FastAPI, with SQLAlchemy's async mode
# executables: python3.12
"$CONDA/bin/uvicorn" --app-dir "$APPS" --no-access-log --port "$PORT" orders:app &
load "http://127.0.0.1:$PORT/orders"
