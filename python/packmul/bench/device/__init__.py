"""`packmul bench --device`: products on any PyTorch device."""
