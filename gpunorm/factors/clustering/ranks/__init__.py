"""The clustering of Lun, Bach and Marioni (2016): rank correlation, Ward's tree, a dynamic cut."""
