# A file that runs code as it is loaded.

probe();
1;
