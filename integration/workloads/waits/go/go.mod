module gowaits

go 1.19
