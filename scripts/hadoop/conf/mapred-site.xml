<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property name="mapreduce.framework.name" value="yarn"/>
  <property name="mapreduce.shuffle.port" value="@PORT+13@"/>
  <property name="mapreduce.jobhistory.address" value="127.0.0.1:@PORT+14@"/>
  <property name="mapreduce.jobhistory.webapp.address" value="127.0.0.1:@PORT+15@"/>
  <property name="mapreduce.jobhistory.admin.address" value="127.0.0.1:@PORT+16@"/>
  <property name="mapreduce.application.classpath" value="@STATE@/hadoop/conf,@STATE@/hadoop/lib/*"/>
  <property name="mapreduce.client.submit.file.replication" value="@COPIES@"/>

  <!-- The admin options come first, so a job's own options can override them.
       The class archive applies only to a class path that starts with Hadoop's jars. -->
  <property name="grms.cluster.java.opts" value="@@STATE@/hadoop/conf/java.opts -cp @STATE@/hadoop/lib/*:$CLASSPATH"/>
  <property name="yarn.app.mapreduce.am.admin-command-opts" value="${grms.cluster.java.opts} -javaagent:@STATE@/hadoop/loopback.jar"/>
  <property name="mapreduce.admin.map.child.java.opts" value="${grms.cluster.java.opts}"/>
  <property name="mapreduce.admin.reduce.child.java.opts" value="${grms.cluster.java.opts}"/>
  <property name="yarn.app.mapreduce.am.command-opts" value="-Xmx512m"/>
  <property name="yarn.app.mapreduce.am.resource.mb" value="768"/>

  <!-- On one node, early reducers and speculative copies only take cores from the rest. -->
  <property name="mapreduce.job.reduce.slowstart.completedmaps" value="1.0"/>
  <property name="mapreduce.map.speculative" value="false"/>
  <property name="mapreduce.reduce.speculative" value="false"/>

  <!-- @IF-SEVERAL@ -->
  <property name="mapreduce.map.speculative" value="true"/>
  <property name="mapreduce.reduce.speculative" value="true"/>
  <!-- Give up on a dead node's map outputs in seconds. All nodes share one host name, so none can be banned by it. -->
  <property name="mapreduce.reduce.shuffle.connect.timeout" value="2000"/>
  <property name="mapreduce.reduce.shuffle.retry-delay.max.ms" value="2000"/>
  <property name="yarn.app.mapreduce.am.job.node-blacklisting.enable" value="false"/>
  <!-- @END-IF@ -->

  <!-- Short jobs spend most of their time waiting for the next poll. -->
  <property name="yarn.app.mapreduce.am.scheduler.heartbeat.interval-ms" value="100"/>
  <property name="mapreduce.client.completion.pollinterval" value="100"/>
  <property name="mapreduce.client.progressmonitor.pollinterval" value="200"/>
  <property name="mapreduce.task.progress-report.interval" value="1000"/>
</configuration>
