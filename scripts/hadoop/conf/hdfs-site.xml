<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property name="dfs.namenode.http-address" value="127.0.0.1:@PORT+1@"/>
  <property name="dfs.datanode.address" value="127.0.0.1:@PORT+2@"/>
  <property name="dfs.datanode.http.address" value="127.0.0.1:@PORT+3@"/>
  <property name="dfs.datanode.ipc.address" value="127.0.0.1:@PORT+4@"/>
  <property name="dfs.datanode.hostname" value="localhost"/>
  <property name="dfs.replication" value="@COPIES@"/>

  <!-- Leave safe mode as soon as every DataNode has reported, and no sooner. -->
  <property name="dfs.namenode.safemode.min.datanodes" value="@NODES@"/>
  <property name="dfs.namenode.safemode.extension" value="0"/>
  <property name="dfs.heartbeat.interval" value="1"/>

  <!-- Closing a file otherwise often sleeps for 400 ms. -->
  <property name="dfs.client.block.write.locateFollowingBlock.initial.delay.ms" value="10"/>
  <property name="dfs.client.block.write.locateFollowingBlock.retries" value="12"/>

  <!-- With so few DataNodes, none can be passed over for being busy. -->
  <property name="dfs.namenode.redundancy.considerLoad" value="false"/>
</configuration>
