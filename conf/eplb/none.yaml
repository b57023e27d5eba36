# Experts are dealt to the ranks in order.
name: none
