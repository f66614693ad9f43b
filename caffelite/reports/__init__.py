"""What people look at: pages, figures, training curves and boxes."""
