# Django, under gunicorn
# executables: python3.12
"$CONDA/bin/django-admin" startproject shop .
"$CONDA/bin/gunicorn" --workers 2 --bind "127.0.0.1:$PORT" shop.wsgi &
load "http://127.0.0.1:$PORT/admin/login/"
