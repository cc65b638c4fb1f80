module gospans

go 1.19
