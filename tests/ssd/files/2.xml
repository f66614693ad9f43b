<annotation>
  <size><width>20</width><height>20</height></size>
</annotation>
