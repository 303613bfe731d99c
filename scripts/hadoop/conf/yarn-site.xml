<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <property name="yarn.resourcemanager.hostname" value="127.0.0.1"/>
  <property name="yarn.resourcemanager.address" value="127.0.0.1:@PORT+5@"/>
  <property name="yarn.resourcemanager.scheduler.address" value="127.0.0.1:@PORT+6@"/>
  <property name="yarn.resourcemanager.resource-tracker.address" value="127.0.0.1:@PORT+7@"/>
  <property name="yarn.resourcemanager.webapp.address" value="127.0.0.1:@PORT+8@"/>
  <property name="yarn.resourcemanager.admin.address" value="127.0.0.1:@PORT+9@"/>
  <property name="yarn.nodemanager.hostname" value="127.0.0.1"/>
  <property name="yarn.nodemanager.address" value="127.0.0.1:@PORT+10@"/>
  <property name="yarn.nodemanager.localizer.address" value="127.0.0.1:@PORT+11@"/>
  <property name="yarn.nodemanager.webapp.address" value="127.0.0.1:@PORT+12@"/>

  <property name="yarn.nodemanager.aux-services" value="mapreduce_shuffle"/>
  <property name="yarn.nodemanager.log-dirs" value="@STATE@/logs/containers"/>
  <property name="yarn.log-aggregation-enable" value="true"/>
  <property name="yarn.log-aggregation.retain-seconds" value="604800"/>
  <property name="yarn.log.server.url" value="http://127.0.0.1:@PORT+15@/jobhistory/logs"/>

  <property name="yarn.nodemanager.resource.memory-mb" value="12288"/>
  <property name="yarn.scheduler.minimum-allocation-mb" value="256"/>
  <property name="yarn.scheduler.maximum-allocation-mb" value="12288"/>
  <!-- JVMs and numerical libraries reserve far more address space than they use. -->
  <property name="yarn.nodemanager.vmem-check-enabled" value="false"/>
  <!-- The default stops all work on a disk that is 90% full. -->
  <property name="yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage" value="100"/>
  <property name="yarn.nodemanager.disk-health-checker.min-free-space-per-disk-mb" value="200"/>
  <!-- Each job leaves its own copy of a packed environment in this cache. -->
  <property name="yarn.nodemanager.localizer.cache.target-size-mb" value="2048"/>
  <property name="yarn.nodemanager.localizer.cache.cleanup.interval-ms" value="60000"/>

  <!-- Short jobs spend most of their time waiting for the next poll. -->
  <property name="yarn.resourcemanager.nodemanagers.heartbeat-interval-ms" value="100"/>
  <property name="yarn.client.application-client-protocol.poll-interval-ms" value="50"/>
  <property name="yarn.resourcemanager.connect.retry-interval.ms" value="500"/>
  <property name="yarn.resourcemanager.connect.max-wait.ms" value="60000"/>

  <!-- @IF-SEVERAL@ -->
  <!-- Notice a dead node in seconds. The defaults take ten minutes. -->
  <property name="yarn.nm.liveness-monitor.expiry-interval-ms" value="10000"/>
  <property name="yarn.client.nodemanager-connect.max-wait-ms" value="2000"/>
  <property name="yarn.client.nodemanager-connect.retry-interval-ms" value="500"/>
  <property name="yarn.resourcemanager.am-scheduling.node-blacklisting-enabled" value="false"/>
  <!-- Small nodes, so that a job's tasks spread over them. -->
  <property name="yarn.nodemanager.resource.memory-mb" value="6144"/>
  <property name="yarn.scheduler.maximum-allocation-mb" value="6144"/>
  <!-- @END-IF@ -->
</configuration>
