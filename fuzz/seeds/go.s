# The tables of a Go 1.20 program with two functions, the first of which has an inlined call.
	.text
text:	.fill 64, 1, 0x90

	.section .gopclntab, "a"
table:	.quad 0x08010000fffffff1, 2, 1, 0
	.quad names - table, units - table, files - table, steps - table, records - table
names:	.asciz "main.outer[int]"
inner:	.asciz "main.inner"
switch:	.asciz "runtime.systemstack"
	.balign 4
units:	.long 0
files:	.asciz "main.go"
# Each pair is a change of value, in zig-zag form, and a length of code.
steps:	.byte 0
sizes:	.byte 2, 1, 16, 7, 32, 20, 47, 4, 0
file:	.byte 2, 32, 0
lines:	.byte 20, 8, 2, 24, 0
calls:	.byte 0, 8, 2, 8, 1, 16, 0
	.balign 8
records: .long 0, first - records, 32, second - records, 64, 0
first:	.long 0, 0, 0, 0, sizes - steps, file - steps, lines - steps, 3, 0, 9
	.byte 0, 0, 0, 4
	.long 0, 0, calls - steps, -1, -1, -1, 0
second:	.long 32, switch - names, 0, 0, sizes - steps, file - steps, lines - steps, 0, 0, 9
	.byte 0, 2, 0, 0
tree:	.long 0, inner - names, 4, 9

	.section .go.buildinfo, "aw"
	.ascii "\377 Go buildinf:\10\2"
	.fill 16, 1, 0
	.ascii "\10go1.20.1"

	.section .noptrdata, "aw"
	.quad table, names
	.fill 20, 8, 0
	.quad text
	.fill 17, 8, 0
	.quad tree
