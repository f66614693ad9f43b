<annotation>
  <size><width>26</width><height>37</height></size>
  <object>
    <name>bird</name><difficult>0</difficult>
    <bndbox><xmin>2</xmin><ymin>5</ymin><xmax>20</xmax><ymax>33</ymax></bndbox>
  </object>
</annotation>
