<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property name="fs.defaultFS" value="hdfs://127.0.0.1:@PORT+0@"/>
  <property name="hadoop.tmp.dir" value="@DATA@"/>

  <!-- On loopback, a refused connection means that the server has gone. -->
  <property name="ipc.client.connect.max.retries" value="3"/>
  <property name="ipc.client.connect.retry.interval" value="100"/>
</configuration>
