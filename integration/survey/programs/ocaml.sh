# The OCaml compiler
# executables: ocamlopt.opt
export PATH=$RIG/ocaml/bin:$PATH OCAMLLIB=$RIG/ocaml/lib/ocaml
cp "$OCAMLLIB/camlinternalFormat.ml" formats.ml
for _ in 1 2 3; do ocamlopt.opt -w -a -c formats.ml; done
